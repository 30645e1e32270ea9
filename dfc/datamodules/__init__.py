"""LightningDataModules."""

from dfc.datamodules.domain_bench import (
    ButterflyDataModule,
    CardsDataModule,
    ColonDataModule,
    EuroSATDataModule,
    FashionDataModule,
    FoodDataModule,
    GarbageDataModule,
    PlantDataModule,
    RockDataModule,
    TissueDataModule,
    YogaDataModule,
)
from dfc.datamodules.domainbed import (
    DomainNetDataModule,
    OfficeHomeDataModule,
    PACSDataModule,
    TerraIncognitaDataModule,
    VLCSDataModule,
)
from dfc.datamodules.multi_source import DomainFolderDataModule, MultiSourceDataModule
from dfc.datamodules.single_domain import DemoDataModule, FolderDataModule, SingleDomainDataModule

__all__ = [
    "ButterflyDataModule",
    "CardsDataModule",
    "ColonDataModule",
    "DemoDataModule",
    "DomainFolderDataModule",
    "DomainNetDataModule",
    "EuroSATDataModule",
    "FashionDataModule",
    "FolderDataModule",
    "FoodDataModule",
    "GarbageDataModule",
    "MultiSourceDataModule",
    "OfficeHomeDataModule",
    "PACSDataModule",
    "PlantDataModule",
    "RockDataModule",
    "SingleDomainDataModule",
    "TerraIncognitaDataModule",
    "TissueDataModule",
    "VLCSDataModule",
    "YogaDataModule",
]
