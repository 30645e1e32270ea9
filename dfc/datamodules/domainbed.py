"""The five multi-source datasets of DomainBed."""

from dfc.datamodules.multi_source import MultiSourceDataModule


class PACSDataModule(MultiSourceDataModule):
    """Photographs, paintings, cartoons and sketches."""

    name = "pacs"


class VLCSDataModule(MultiSourceDataModule):
    """Objects from four photo collections."""

    name = "vlcs"


class OfficeHomeDataModule(MultiSourceDataModule):
    """Everyday objects in four styles."""

    name = "office_home"


class TerraIncognitaDataModule(MultiSourceDataModule):
    """Animals at four camera traps."""

    name = "terra_incognita"


class DomainNetDataModule(MultiSourceDataModule):
    """Objects in six styles."""

    name = "domain_net"
