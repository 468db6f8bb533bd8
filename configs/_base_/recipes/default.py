# For a few hundred to a few thousand images, from scratch. Used if a config sets no recipe.
_base_ = "../runtime.py"

recipe = "default"
epochs = 100
batch = 16

train_dataloader = dict(sampler=dict(type="RareClassSampler"))
train_cfg = dict(augment=dict(type="BatchAugment", aim_below=0.2), close_mosaic_epochs=10)
optim_wrapper = dict(optimizer=dict(type="MuonAdamW", lr=0.004, weight_decay=0.05))
default_hooks = dict(
    param_scheduler=dict(type="ScheduleHook", shape="linear", final_factor=0.01, warmup_epochs=3),
    ema=dict(type="EMAHook", ema_type="RecentStepsEMA", share=0.05),
)
