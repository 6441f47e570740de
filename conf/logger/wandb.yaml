name: wandb
_target_: fednas.tracking.wandb_logger.WandbLogger
mode: auto # online if logged in, unless the data is your own; or online, or offline
project: null # WANDB_PROJECT, or else fednas
entity: null # WANDB_ENTITY, or else your default
timeout: 30 # seconds to wait for the service, at the start and at the end
