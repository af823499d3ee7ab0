"""Test results in the XML that CI services read."""

from collections import Counter
from collections.abc import Mapping
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from nnpackage_run.suite.cases import DIFFERS, FAILED, SKIPPED, Case, Result
from nnpackage_run.terminal import printable

TAGS = {DIFFERS: "failure", FAILED: "error", SKIPPED: "skipped"}


def junit_xml(results: Mapping[Case, Result]) -> bytes:
    """XML cannot hold control characters even as entities, hence `printable`."""
    counts = Counter(result.status for result in results.values())
    totals = {
        "name": "nnpkg",
        "tests": str(len(results)),
        "failures": str(counts[DIFFERS]),
        "errors": str(counts[FAILED]),
        "skipped": str(counts[SKIPPED]),
        "time": f"{sum(result.seconds for result in results.values()):.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals)
    for case, result in results.items():
        names = {"classname": f"nnpkg.{case.backend or 'default'}", "name": printable(case.path)}
        element = SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
        if result.status in TAGS:
            details = [printable(line) for line in result.details]
            headline = next((line for line in details if line.endswith("DIFFERS")), details[0])
            SubElement(element, TAGS[result.status], message=headline).text = "\n".join(details)
        if result.notices:
            SubElement(element, "system-err").text = "\n".join(map(printable, result.notices))
    indent(root)
    return tostring(root, "utf-8", xml_declaration=True)
