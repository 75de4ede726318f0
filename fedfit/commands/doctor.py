import argparse
from dataclasses import asdict

from fedfit.doctor import examine
from fedfit.terminal import say, say_json


def run(arguments: argparse.Namespace) -> int:
    findings = []
    for finding in examine():
        findings.append(finding)
        if not arguments.json:
            say(f"{finding.state:<8} {finding.check:<12} {finding.detail}")
            if finding.remedy:
                say(f"{'':<21} -> {finding.remedy}")
    healthy = all(finding.state != "failed" for finding in findings)
    if arguments.json:
        say_json({"healthy": healthy, "checks": [asdict(finding) for finding in findings]})
    return int(not healthy)
