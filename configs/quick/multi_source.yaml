# What `quick: true` sets on a multi-source dataset, for the methods whose `quick_recipe` counts epochs.
data:
  batch_size: 16
  max_images: 10000
  steps_per_epoch: 50
trainer:
  max_epochs: 8
