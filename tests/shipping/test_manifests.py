"""The files in deploy/, as far as they can be checked with no cloud and no cluster."""

import pytest
import yaml
from _bentoml_sdk.service.config import validate
from bentoml._internal.cloud.schemas.schemasv2 import CreateDeploymentSchema
from bentoml._internal.container.generate import DEFAULT_BENTO_ENVS
from bentoml._internal.utils.cattr import bentoml_cattr

from service import Tokenline
from tests.support.server import ROOT
from tokenline.settings import PREFIX, Settings, read_settings


def settings_of(variables):
    values = {each["name"].removeprefix(PREFIX).lower(): each["value"] for each in variables}
    assert values.keys() <= Settings.model_fields.keys()
    return read_settings(**values)


@pytest.mark.parametrize("kind", ["cpu", "gpu"])
def test_bentomls_schema_keeps_every_key_of_a_bentocloud_file(kind):
    config = yaml.safe_load((ROOT / f"deploy/bentocloud-{kind}.yaml").read_text())
    parsed = bentoml_cattr.structure(config, CreateDeploymentSchema)
    assert bentoml_cattr.unstructure(parsed) == config
    assert parsed.access_authorization
    overrides = parsed.services[Tokenline.name].config_overrides
    assert validate(overrides) == overrides
    assert overrides["traffic"]["concurrency"] < settings_of(config["envs"]).max_num_seqs


def test_the_kubernetes_pod_fits_the_image_and_the_service():
    deployment, *_ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    settings_of(container["env"])
    assert pod["securityContext"]["runAsUser"] == DEFAULT_BENTO_ENVS["uid_gid"]
    probed = {probe["httpGet"]["path"] for key, probe in container.items() if key.endswith("Probe")}
    assert probed == {"/readyz", "/livez"}
