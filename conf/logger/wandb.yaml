name: wandb
_target_: fednas.tracking.wandb_logger.WandbLogger
mode: auto # online, offline, or auto: online if you are logged in and the data is not your own
project: null # null is WANDB_PROJECT, or else fednas
entity: null # null is WANDB_ENTITY, or else your default
timeout: 30 # seconds to wait for the service, at the start and at the end
