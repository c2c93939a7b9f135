"""Runs Argo CD's health checks in Lua."""

import json
import subprocess
import unittest
from pathlib import Path

import yaml

CHECKS = yaml.safe_load((Path(__file__).parents[2] / "deploy/argocd-health.yaml").read_text())


def format_lua(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {format_lua(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(format_lua, value)) + "}"
    return json.dumps(value)


def get_health(kind: str, **fields: object) -> str:
    check = CHECKS["data"][f"resource.customizations.health.kube-nsq.dev_{kind}"]
    resource = format_lua({"metadata": {"generation": 2}, **fields})
    script = f"obj = {resource}\nio.write((function()\n{check}\nend)().status)"
    return subprocess.check_output(["lua", "-"], input=script, text=True)


class HealthTest(unittest.TestCase):
    def test_resource_without_status_is_progressing(self) -> None:
        self.assertEqual(get_health("NsqCluster"), "Progressing")
        self.assertEqual(get_health("Topic", status={"observedGeneration": -1}), "Progressing")

    def test_health_follows_ready_condition_of_current_generation(self) -> None:
        for kind in ["NsqCluster", "Topic", "Channel"]:
            for generation, ready, reason, expected in [
                (2, "True", "Synced", "Healthy"),
                (1, "True", "Synced", "Progressing"),
                (2, "False", "ClusterNotFound", "Progressing"),
                (2, "False", "InvalidSpec", "Degraded"),
                (1, "False", "InvalidSpec", "Progressing"),
                (2, "False", "ShardUnavailable", "Degraded"),
            ]:
                conditions = [
                    {"type": "Spread", "status": "False", "reason": "SharedNode"},
                    {"type": "Ready", "status": ready, "reason": reason},
                ]
                if ready == "False":
                    progress = "Stalled" if reason == "InvalidSpec" else "Reconciling"
                    conditions.append({"type": progress, "status": "True", "reason": reason})
                status = {"observedGeneration": generation, "conditions": conditions}
                self.assertEqual(get_health(kind, status=status), expected, (kind, reason))
