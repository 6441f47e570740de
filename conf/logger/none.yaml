name: none
_target_: fednas.tracking.logger.Logger
