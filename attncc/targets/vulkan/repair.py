"""Patches IREE's SPIR-V, between two compiler phases, with float controls and a memory model that no flag sets."""

from __future__ import annotations

import re

_HEADER = re.compile(r"GLSL450 requires #spirv\.vce<v1\.\d, \[(.*?)\], \[(.*?)\]>")
_MODULE = re.compile(r"^( *)spirv\.module .*?^\1}", re.MULTILINE | re.DOTALL)


def repair(text: str, keeps_subnormals: bool) -> str:
    text, count = _MODULE.subn(lambda found: _repair_module(found[0], keeps_subnormals), text)
    assert count or "hal.executable.variant" not in text, "IREE made no SPIR-V module"
    return text


def _repair_module(text: str, keeps_subnormals: bool) -> str:
    header = _HEADER.search(text)
    assert header, "the SPIR-V module has an unknown header"
    capabilities, model = header[1].split(", "), "GLSL450"
    # Left to itself, a driver may assume that there are no infinities, round f16 toward zero and regroup sums.
    modes = {"SignedZeroInfNanPreserve": 32} | ({"RoundingModeRTE": 16} if "Float16" in capabilities else {})
    if keeps_subnormals and "Float16" in capabilities:
        modes["DenormPreserve"] = 16
    capabilities = list(dict.fromkeys([*capabilities, *modes, "GroupNonUniform"]))  # the last is for the built-ins
    text = re.sub(
        r'( *spirv\.ExecutionMode @\w+ )"LocalSize".*\n',
        lambda line: line[0] + "".join(f'{line[1]}"{mode}", {width}\n' for mode, width in modes.items()),
        text,
    )
    text = re.sub(r"(spirv\.F(?:Add|Sub|Mul) %\w+, %\w+) : (f\d\d)", r"\1 {no_contraction} : \2", text)
    # It may also skip a rounding to f16 whose result is widened again.
    rounded = set(re.findall(r"(%\w+) = spirv\.FConvert %\w+ : f32 to f16", text))
    text = re.sub(r"spirv\.FConvert (%\w+)(?= : f16)", lambda x: x[0] + " {no_contraction}" * (x[1] in rounded), text)
    if "CooperativeMatrixKHR" in capabilities:
        # They need Vulkan's memory model, in which a barrier orders only marked accesses and must publish them.
        capabilities, model = [*capabilities, "VulkanMemoryModel"], "Vulkan"
        text = re.sub(r'(spirv\.(?:Load|Store) "Workgroup" [^:]*):', r'\1["NonPrivatePointer"] :', text)
        text = re.sub(r"Major>(?= : !spirv\.ptr<[^,]*, Workgroup>)", "Major>, <NonPrivatePointer>", text)
        text = text.replace("|WorkgroupMemory>", "|WorkgroupMemory|MakeAvailable|MakeVisible>")
    # From 1.6 on, the built-in subgroup size is the true one, and subgroups are full if it divides the block.
    return text.replace(header[0], f"{model} requires #spirv.vce<v1.6, [{', '.join(capabilities)}], [{header[2]}]>")
