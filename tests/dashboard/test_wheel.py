from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder

from tests.support import REPOSITORY

STATIC = "attestream_services/gateway/dashboard/static"


def test_the_wheel_holds_the_dashboard_and_a_licence_for_each_library(tmp_path):
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(tmp_path), versions=["standard"])
    services = REPOSITORY / "services"
    files = {str(path.relative_to(services)) for path in (services / STATIC).rglob("*") if path.is_file()}
    libraries = [path.name for path in (services / STATIC / "vendor").iterdir() if path.is_dir()]
    with ZipFile(wheel) as archive:
        assert {f"{STATIC}/index.html"} < files <= set(archive.namelist())
        titles = {name: archive.read(f"{STATIC}/vendor/{name}/LICENSE").split()[:2] for name in libraries}
    assert titles == {"htm": [b"Apache", b"License"], "preact": [b"The", b"MIT"]}
