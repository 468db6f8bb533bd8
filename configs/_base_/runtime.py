# The data loaders, loops and hooks. Recipes inherit from this file.
# The dataset, classes, input size and batch size are resolved after inheritance and overrides.
device = None  # None selects a GPU if one is available
cuda_graphs = False  # replay the layers of a one-stage detector as CUDA graphs
tensorboard = False
randomness = dict(seed=0)
env_cfg = dict(cudnn_benchmark=True)

train_dataloader = dict(
    num_workers=0,  # images are cached in memory, and augmented on the model's device
    sampler=dict(type="DefaultSampler", shuffle=True),
    batch_sampler=dict(type="MosaicBatchSampler"),
    dataset=dict(type="PhotoDataset", split="train", pipeline=[]),
)

scoring_pipeline = [
    dict(type="LoadPhoto"),
    dict(type="Letterbox"),
    dict(type="mmdet.PackDetInputs"),
]
val_dataloader = dict(
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False, round_up=False),
    dataset=dict(type="PhotoDataset", split="val", pipeline=scoring_pipeline),
)
test_dataloader = dict(
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False, round_up=False),
    dataset=dict(type="PhotoDataset", split="test", pipeline=scoring_pipeline),
)
del scoring_pipeline

train_cfg = dict(type="AugmentedTrainLoop", val_interval=1)
val_cfg = dict(type="ValLoop")
val_evaluator = dict(type="WeedMetric")

optim_wrapper = dict(
    type="MixedPrecisionOptimWrapper",
    precision="auto",
    constructor="DecayGroupsConstructor",
    clip_grad=dict(max_norm=10.0),
)

default_hooks = dict(
    runtime_info=dict(type="SyncFreeInfoHook"),
    logger=dict(type="LoggerHook", interval=10),
    norm_warmup=dict(type="NormWarmupHook"),
    checkpoint=dict(type="RunFilesHook"),
    progress=dict(type="ProgressHook"),
)
