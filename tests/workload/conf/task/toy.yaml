_target_: tests.workload.toy.Toy
dropout: 0.2
batch_norm: false
ballast: 5
samples: 101
validation: 23
