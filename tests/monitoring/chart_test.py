"""Tests the Helm chart's monitoring manifests and its platform-specific settings."""

import json
import subprocess
import unittest
from pathlib import Path

import yaml

CHART_DIRECTORY = Path(__file__).parents[2] / "charts/kube-nsq"


def render_manifests(kind: str, *arguments: str) -> list[dict]:
    """Runs `helm template` and returns the manifests of the given `kind`.

    Each of `arguments` is a Helm flag, or a `key=value` pair under the chart's `monitoring` values.
    """
    flags = [arg if arg.startswith("--") else f"--set=monitoring.{arg}" for arg in arguments]
    output = subprocess.check_output(
        ["helm", "template", CHART_DIRECTORY, "--set=crds.install=false", *flags]
    )
    return [
        manifest for manifest in yaml.safe_load_all(output) if manifest and manifest["kind"] == kind
    ]


class ChartTest(unittest.TestCase):
    def test_defaults_require_no_prometheus_operator_crds(self) -> None:
        self.assertEqual(render_manifests("PodMonitor") + render_manifests("PrometheusRule"), [])

    def test_omits_user_id_when_platform_assigns_it(self) -> None:
        self.assertIn("runAsUser", str(render_manifests("Deployment")))
        for flag in ["--api-versions=security.openshift.io/v1", "--set=platformAssignsUser=true"]:
            deployment = str(render_manifests("Deployment", flag))
            self.assertNotIn("65532", deployment)
            self.assertIn("--platform-assigns-user", deployment)

    def test_pod_template_extends_operator_container_and_keeps_selector(self) -> None:
        variable = {"name": "A", "value": "1"}
        template = {
            "metadata": {"labels": {"team": "a", "app.kubernetes.io/name": "other"}},
            "spec": {"containers": [{"name": "operator", "env": [variable]}]},
        }
        flag = f"--set-json=podTemplate={json.dumps(template)}"
        [deployment] = render_manifests("Deployment", flag)
        pod, selector = deployment["spec"]["template"], deployment["spec"]["selector"]
        self.assertEqual(pod["metadata"]["labels"], selector["matchLabels"] | {"team": "a"})
        [container] = pod["spec"]["containers"]
        self.assertEqual([item["name"] for item in container["env"]], ["POD_NAME", "A"])
        self.assertIn("--name=kube-nsq", container["args"])

    def test_rejects_unsupported_kubernetes_version(self) -> None:
        self.assertTrue(render_manifests("Deployment", "--kube-version=1.30.0-vendor.1"))
        with self.assertRaises(subprocess.CalledProcessError):
            render_manifests("Deployment", "--kube-version=1.29.9")

    def test_pod_monitor_endpoints_set_labels_used_by_queries(self) -> None:
        monitors = render_manifests(
            "PodMonitor", "podMonitors.enabled=true", "podMonitors.labels.team=a"
        )
        self.assertEqual(
            [monitor["metadata"]["labels"]["team"] for monitor in monitors], ["a", "a"]
        )
        labels = [
            [rule["targetLabel"] for rule in endpoint["relabelings"]]
            for monitor in monitors
            for endpoint in monitor["spec"]["podMetricsEndpoints"]
        ]
        self.assertEqual(labels, 4 * [["component", "nsq_cluster"]])

    def test_prometheus_rule_matches_alerts_file(self) -> None:
        [prometheus_rule] = render_manifests("PrometheusRule", "alerts.enabled=true")
        self.assertEqual(
            prometheus_rule["spec"],
            yaml.safe_load((CHART_DIRECTORY / "files/alerts.yaml").read_text()),
        )

    def test_omits_disabled_alert_and_sets_runbook_url(self) -> None:
        settings = ["enabled=true", "disabled={NsqBacklogOld}", "runbookUrl=http://docs.test/m"]
        [prometheus_rule] = render_manifests(
            "PrometheusRule", *(f"alerts.{setting}" for setting in settings)
        )
        first_alert = prometheus_rule["spec"]["groups"][0]["rules"][0]
        self.assertEqual(
            first_alert["annotations"]["runbook_url"], "http://docs.test/m#nsqnoconsumers"
        )

    def test_config_maps_match_dashboard_files(self) -> None:
        config_maps = render_manifests("ConfigMap", "dashboards.enabled=true")
        files = (CHART_DIRECTORY / "files/dashboards").iterdir()
        self.assertCountEqual(
            [config_map["data"] for config_map in config_maps],
            [{f"kube-nsq-{file.name}": file.read_text()} for file in files],
        )
        self.assertEqual(
            {config_map["metadata"]["labels"]["grafana_dashboard"] for config_map in config_maps},
            {"1"},
        )

    def test_stat_panels_query_the_current_value(self) -> None:
        files = (CHART_DIRECTORY / "files/dashboards").iterdir()
        panels = [panel for file in files for panel in json.loads(file.read_text())["panels"]]
        targets = [panel["targets"][0] for panel in panels if panel["type"] == "stat"]
        self.assertEqual({(it["instant"], it["range"]) for it in targets}, {(True, False)})


if __name__ == "__main__":
    unittest.main()
