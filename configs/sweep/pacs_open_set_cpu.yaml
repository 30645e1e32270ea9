# Unknown classes in an unseen domain, at a size for a CPU: 2 methods x 4 targets x 3 seeds = 24 runs.
datasets: [pacs]
methods: [erm, insure]
targets: [art_painting, cartoon, photo, sketch]
seeds: [0, 1, 2]
config: [configs/quick.yaml]
flags:
  - --data.held_out_fraction=0.3
  - --data.max_images=3000
  - --data.batch_size=8
  - --trainer.max_epochs=3
  - --ood.every_n_epochs=0
  - --ood.detectors=[msp, energy, knn]
  - --ood.sets=[]
  - --ood.tuning_set=null
  - --ood.filter_image_size=56  # these detectors do not read the frozen network
