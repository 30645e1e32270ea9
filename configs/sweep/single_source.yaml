# INSURE, Table IX: ResNet-18 trained on one PACS domain, and tested on the others. 24 runs. The report's table is `single_source`.
datasets: [pacs]
methods: [erm, insure]
seeds: [0, 1, 2]
flags: [--model.backbone, resnet18.tv_in1k]
variants:
  - {data.source_domains: art_painting}
  - {data.source_domains: cartoon}
  - {data.source_domains: photo}
  - {data.source_domains: sketch}
