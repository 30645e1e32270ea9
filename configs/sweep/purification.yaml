# INSURE, Table X: purification through the class head or the domain head. 24 runs. The report's table is `purification`.
datasets: [pacs]
methods: [insure]
seeds: [0, 1, 2]
targets: [art_painting, cartoon, photo, sketch]
variants:
  - {}
  - {model.purification_head: domain}
