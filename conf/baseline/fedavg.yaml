name: fedavg
_target_: fednas.learners.supervised.Learner
