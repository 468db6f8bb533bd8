# RVDR-YOLOv8's published settings. Those that the paper omits follow MMYOLO's YOLOv8 recipe.
_base_ = "../runtime.py"

recipe = "rvdr_paper"
epochs = 300
batch = 32
size = 640

train_cfg = dict(augment=dict(type="BatchAugment"), close_mosaic_epochs=10)
optim_wrapper = dict(
    optimizer=dict(
        type="SGD", lr=0.01, momentum=0.937, weight_decay=0.0005, nesterov=True, foreach=True
    )
)
default_hooks = dict(
    param_scheduler=dict(
        type="ScheduleHook",
        shape="linear",
        final_factor=0.01,
        warmup_epochs=3,
        warmup_bias_lr=0.1,
        warmup_momentum=0.8,
    ),
    ema=dict(type="EMAHook", ema_type="FusedExpMomentumEMA", momentum=0.0001),
)
