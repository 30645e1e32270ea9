"""The five multi-source datasets of DomainBed."""

from dfc.datamodules.multi_source import MultiSourceDataModule


class PACSDataModule(MultiSourceDataModule):
    name = "pacs"


class VLCSDataModule(MultiSourceDataModule):
    name = "vlcs"


class OfficeHomeDataModule(MultiSourceDataModule):
    name = "office_home"


class TerraIncognitaDataModule(MultiSourceDataModule):
    name = "terra_incognita"


class DomainNetDataModule(MultiSourceDataModule):
    name = "domain_net"
