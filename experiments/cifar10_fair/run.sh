#!/bin/sh
# Tunes each method on seed 0, adds two seeds at its best settings, and writes the report.
# Run it from the clone; again, to continue. Arguments go to every run: dataset.root=..., say.
set -euf
out=runs/cifar10_fair
run() { python run.py -m experiment=cifar10_fair report=false "$@"; }
rates=lr=0.05,0.15
fedbn='baseline=fedavg keep_local=[norms]'
fedadam='baseline=fedavg server=fedadam'

run "$@" out=$out/fednas $rates adapt_lr=0.05
run "$@" out=$out/fednas-faster lr=0.05 adapt_lr=0.15
run "$@" out=$out/fednas-slower lr=0.15 adapt_lr=0.02
run "$@" out=$out/fedavg baseline=fedavg $rates adapt_lr=0.01,0.05,0.15
run "$@" out=$out/fedbn $fedbn $rates adapt_lr=0.01,0.05,0.15
run "$@" out=$out/fedadam $fedadam $rates server.lr=0.01,0.03 adapt_lr=0.02
run "$@" out=$out/fedadam-faster $fedadam lr=0.05 server.lr=0.01 adapt_lr=0.05
run "$@" out=$out/ditto baseline=ditto $rates baseline.pull=0.1,1
run "$@" out=$out/perfedavg baseline=perfedavg $rates baseline.inner_lr=0.01,0.05,0.2,0.6
run "$@" out=$out/maml baseline=maml $rates baseline.inner_lr=0.2,0.6
run "$@" out=$out/local baseline=local lr=0.005,0.015,0.05,0.15

run "$@" seed=1,2 out=$out/fednas lr=0.15 adapt_lr=0.05
run "$@" seed=1,2 out=$out/fedavg baseline=fedavg lr=0.15 adapt_lr=0.05
run "$@" seed=1,2 out=$out/fedbn $fedbn lr=0.15 adapt_lr=0.05
run "$@" seed=1,2 out=$out/fedadam $fedadam lr=0.05 server.lr=0.01 adapt_lr=0.02
run "$@" seed=1,2 out=$out/ditto baseline=ditto lr=0.05 baseline.pull=1
run "$@" seed=1,2 out=$out/perfedavg baseline=perfedavg lr=0.15 baseline.inner_lr=0.2
run "$@" seed=1,2 out=$out/maml baseline=maml lr=0.05 baseline.inner_lr=0.2
run "$@" seed=1,2 out=$out/local baseline=local lr=0.05

# These two take the settings of FedNAS and of FedAvg.
run "$@" seed=0,1,2 out=$out/simultaneous search.simultaneous=true lr=0.15 adapt_lr=0.05
run "$@" seed=0,1,2 out=$out/longer baseline=fedavg rounds=60 eval_every=60 lr=0.15 adapt_lr=0.05

python run.py report $out
