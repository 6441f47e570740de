# The defaults suit a laptop. docs/settings.md explains them, or names the page that does.
defaults:
  - _self_
  - model: resnet18 # the mode, the dataset, the space and the baseline may each choose another
  - partition: lda
  - search: dense
  - privacy: none
  - server: fedavg
  - executor: auto
  - logger: wandb
  - mode: global
  - dataset: digits
  - space: darts
  - baseline_model: null # another network for the baselines, which leaves a search its supernet
  - baseline: fednas
  - optional recipe: ${dataset}/${mode} # the paper's settings, where it has some
  - experiment: null
  - optional recipe/by_space: ${experiment}/${space} # what a preset needs in one space only
  - optional recipe/by_mode: ${experiment}/${mode}
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
val_share: 0.1 # of a client's images, unless the data declares its own
test_share: 0.2
official_test: false # deal the dataset's own test images to personalized clients
rounds: 5
local_epochs: 1
clients_per_round: null # all
client_dropout: 0.0 # the chance that a sampled client does not answer
unseen_clients: 0.0 # a share of the clients, or a list of names: they never train, and are scored apart
patience: null # end a phase after this many scores without a gain
max_seconds: null # end a phase after the round that passes this time
batch_size: 32
optimizer: sgd # or adamw
lr: 0.05
alpha_lr: 0.01 # with few steps, the paper's 3e-4 leaves α at its random start
schedule: constant # or cosine (over local epochs), or cosine_rounds
min_lr: 0.001
momentum: 0.9
weight_decay: 3.0e-4
clip: 5.0
proximal: 0.0 # FedProx's μ
keep_local: [] # norms (FedBN), head (FedPer), alpha, or patterns of tensors' names
callbacks: null # Lightning's, each with its _target_ and arguments
class_weights: false
adapt_epochs: 1
adapt_lr: null # lr
refresh_norms: true # measure BN's statistics again for each client's own model
keep_better: false # keep the global model where adaptation loses on validation
pretrained: false # true, or a safetensors file
freeze_backbone: false # train the head alone
tuning: full # or head, or lora: which weights of a pretrained network train; auto for space=backbones
closed_form_head: false # start from the head that ridge regression gives
eval_every: 1
select: accuracy # or balanced_accuracy, or last
genotype: null
secure_aggregation: false # true under `fednas serve`: the coordinator reads only totals over sites

model:
  channels: 8
  cells: 3

search:
  candidates:
    [none, max_pool_3x3, avg_pool_3x3, skip_connect, sep_conv_3x3, sep_conv_5x5, dil_conv_3x3, dil_conv_5x5]
  alpha_weight_decay: 1.0e-3
  train_weight: 1.0 # MiLeNAS's λ; 0 is first-order DARTS
  halves: true # false trains both w and α on all of a client's training images
  simultaneous: false # w and α share the pass over the w-batch: two passes a step, not three
  warmup_rounds: 0 # rounds that train w alone
  max_identities: null # in each cell of the genotype
  max_parameters: null # a budget for the derived network; give this or max_macs
  max_macs: null
  cost_weight: 1.0 # how hard a budget steers α
  budgets: null # shares, or amounts: [1,0.35], or by client as {phone:[5ms,8MB],clinic:50MMAC}
  pick: best # or a control in its place: imagenet, random, largest, uniform or shallow

retrain:
  rounds: 20
  local_epochs: 1
  lr: 0.05
  channels: ${model.channels}
  cells: ${model.cells}
  drop_path: 0.0
  ramp_drop_path: false
  auxiliary: false
  share_weights: true # in mode=transfer; false trains each client alone

device: auto
precision: float32 # or bfloat16: mixed precision
compile: false
threads: 1
out: null # runs/<dataset>-<mode>-<baseline>-<checksum of the settings>
label: null # the name of this run's row in reports
overwrite: false
dry_run: false
report: true # report.html and its figures, when the run ends

hydra:
  sweep: # FedNAS makes the folders: `out`, and in it one for each job
    dir: .
    subdir: .
  output_subdir: null
  job:
    chdir: false
