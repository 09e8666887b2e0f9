"""Adds the contracts to `attestream-sdk`. In a checkout they lie beside it, and an sdist already has them."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AddContracts(BuildHookInterface):
    def initialize(self, version, build_data):
        contracts = Path(self.root).parent / "contracts" / "attestream_contracts"
        if not Path(self.root, contracts.name).is_dir():
            build_data["force_include"][str(contracts)] = contracts.name
