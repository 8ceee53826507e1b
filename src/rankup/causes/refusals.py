"""Advice for a program that refuses what it was asked for, by the form of its refusal."""

from __future__ import annotations

import re

from rankup.causes.advice import Facts, fix
from rankup.causes.exceptions import own_request
from rankup.report import Remedy

# These are about a value in the code, which no setting chooses.
_OF_THE_CODE = re.compile(
    r"(?i)unsupported operand|object (?:does not|doesn't) support|invalid (?:literal|syntax)|\[Errno"
    "|Operation not supported"
)
_OTHER_GPU = re.compile(
    r"(?i)requires? (?:GPUs with )?sm[\W_]{0,3}\d|GPUs or newer|(?:minimum|compute|with) capability"
    r"|unsupported architecture|supported (?:on|for) (?:this |the current )?(?:GPU|sm_?\d)"
)
_UNKNOWN_NAME = re.compile(
    r"(?i)\b(?:unknown|invalid|unrecognized) (?:[\w-]+ ){0,3}\w*(?:method|backend|parser|_format)"
    r"|unknown (?:[\w-]+ ){0,2}(?:name|kernel)|must be one of|cho+se from|is not a valid (?-i:[A-Z][a-z])"
    r"|not (?:found )?in .{0,40}registry"
)
_UNSUPPORTED = re.compile(
    r"(?i)not (?:yet )?(?:supported|implemented|compatible)|(?:not|n't) (?:currently )?support|unsupported"
    r"|NotImplemented|only support|is deprecated|set to True|incompatible with|cannot be (?:used|enabled)"
    r"|mutually exclusive|only (?:available|compatible|works)|is not valid for|no support for"
)
_CONDITION = re.compile(
    r"(?i)\brequires?\b|\b(?:must|should)(?: not)? (?:be|equal|match|exceed)|cannot (?:\w+ )?(?:both|combine)"
    r"|(?:greater|larger|less|smaller) than|\bexceeds\b|conflict|not valid|invalid (?:value|config)"
    r"|: (?:assert|Expected) .{0,200}(?:[<>]|==)"
)
_OF_SETTINGS = re.compile(r"(?i)config|\bmode\b|\b(?:en|dis)abled\b")
_OPTION = re.compile(r"(?<![\w'-])--[a-z][\w-]{2,60}|\b(?:VLLM|SGLANG|NVTE|RAY)_[A-Z\d_]{3,60}")
# Tensors have such names too, so a setting goes by its first or last word, or by being on or off.
_SETTING = re.compile(
    r"\b(?:(?:max|min|num|use|enable|disable)_\w{2,60}|[a-z]\w{1,60}_(?:size|len|length|steps|dtype|backend"
    r"|mode|parallel|parallelism|type|format|strategy|stage|fraction|map)|[a-z]+_\w{1,60}(?==(?:True|False)))\b"
)
_MOST_NAMED = 3


def other_settings(facts: Facts) -> list[Remedy]:
    message = facts.message
    if _OF_THE_CODE.search(message):
        return []
    if _OTHER_GPU.search(message):
        return [
            fix(
                "That kernel was not made for this GPU. Choose another backend or format of the weights, or "
                "install a release that supports the GPU."
            )
        ]
    if _UNKNOWN_NAME.search(message):
        return [
            fix(
                "This release does not know that name. Choose one that it has, or upgrade to a release that "
                "has this one. A plugin's, or your own, must be imported first."
            )
        ]
    says_how = "".join(each.summary for each in own_request(facts))
    names = dict.fromkeys(named_options(facts) + _SETTING.findall(message))
    named = " or ".join([name for name in names if name not in says_how][:_MOST_NAMED])
    if _UNSUPPORTED.search(message) and (named or not says_how):  # no option sets a tensor's strides
        option = named or "the option that the error names"
        return [fix(f"Turn off or replace {option}, or upgrade to a release that has it.")]
    if _CONDITION.search(message) and (named or _OF_SETTINGS.search(message)) and not says_how:
        return [
            fix(
                f"The program refuses its settings. Change {named or 'them'} to meet the error's condition, "
                "or turn off the feature that has it."
            )
        ]
    return []


def named_options(facts: Facts) -> list[str]:
    """The flags and the engines' variables in the error's own words."""
    return _OPTION.findall(facts.message)
