# INSURE, Table V: each mask is trained once, and tested hard and soft. 24 runs. The report's table is `mask_kinds`.
datasets: [pacs]
methods: [insure]
seeds: [0, 1, 2]
targets: [art_painting, cartoon, photo, sketch]
variants:
  - {}
  - {model.training_mask: soft}
tests:
  - {model.inference_mask: soft}
