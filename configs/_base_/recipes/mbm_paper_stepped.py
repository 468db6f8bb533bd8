# The paper specifies a step schedule without milestones. These are Darknet's defaults.
_base_ = "mbm_paper.py"

recipe = "mbm_paper_stepped"

default_hooks = dict(param_scheduler=dict(shape="step", steps=(0.8, 0.9)))
