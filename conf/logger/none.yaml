name: none
_target_: fednas.outputs.logger.Logger
