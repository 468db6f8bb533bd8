# YOLOv8-MBM's published settings differ from RVDR-YOLOv8's only in the momentum.
_base_ = "rvdr_paper.py"

recipe = "mbm_paper"

optim_wrapper = dict(optimizer=dict(momentum=0.9))
