name: perfedavg
_target_: fednas.learners.meta.PerFedAvg
inner_lr: 0.1
hessian_free: false
delta: 0.001 # the step of the Hessian-free variant's central differences
