# INSURE, Table IX: ResNet-50 trained on one DomainNet domain, and tested on the others. 36 runs. The report's table is `single_source`.
datasets: [domain_net]
methods: [erm, insure]
seeds: [0, 1, 2]
variants:
  - {data.source_domains: clipart}
  - {data.source_domains: infograph}
  - {data.source_domains: painting}
  - {data.source_domains: quickdraw}
  - {data.source_domains: real}
  - {data.source_domains: sketch}
