name: maml
_target_: fednas.learners.meta.Maml
inner_lr: 0.2
inner_steps: 1
