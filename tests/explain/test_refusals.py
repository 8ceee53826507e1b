"""A program that refuses its settings is no bug in the script: the advice is to change them."""

import pytest

from tests.explain.samples import ILLEGAL, STEPS, explained, inside, raised, torchrun_summary


def advice(text):
    return [each.summary for each in explained(text).findings[0].remedies]


@pytest.mark.parametrize(
    ("error", "has"),
    [
        ("ValueError: zap_size (8) must not exceed the number of shards (2)", "Change zap_size to"),
        ("RuntimeError: Zap(fuse_norms=True) requires the grouped path", "Change fuse_norms to"),
        ("ValueError: --zap requires --zip", "Change --zap or --zip to"),
        ("RuntimeError: Expected 128 % block_size == 0", "Change block_size to"),
        ("ValueError: batch_size (4) must be divisible by num_generations (8)", "or num_generations to"),
        ("ZapConfigError: Zapping requires a shared directory", "Change them to"),
        ("ValueError: Unknown zap backend: zip", "does not know that name"),
        ("KeyError: 'Zip is not in the models registry'", "does not know that name"),
        ("RuntimeError: Zap requires SM 10.0 or higher", "not made for this GPU"),
        ("ValueError: Zap does not support use_cache=True", "Turn off or replace use_cache,"),
    ],
)
def test_the_form_of_a_refusal_chooses_the_first_remedy(error, has):
    assert has in advice(raised(error))[0]


@pytest.mark.parametrize(
    "error",
    [
        "TypeError: unsupported operand type(s) for -: 'NoneType' and 'int'",
        "TypeError: 'tuple' object does not support item assignment",
        "OSError: [Errno 95] Operation not supported",
        "ValueError: Invalid format specifier '.4f ' for object of type 'float'",
        "ValueError: '/data/zap' is not a valid directory",
        "ValueError: Checkpoint version 2 does not match the expected version 3",
        "OSError: [Errno 107] Transport endpoint is not connected",
        "ValueError: zap_indices must be contiguous",
        "RuntimeError: a leaf Variable that requires grad is being used in an in-place operation.",
    ],
)
def test_a_value_in_the_code_is_no_setting(error):
    assert advice(raised(error))[0].startswith("Fix the exception")


def test_an_error_that_says_how_to_meet_its_condition_is_not_repeated():
    first, second, *_ = advice(raised("ValueError: zap_size must be even. Pass zap_size=2."))
    assert "says: Pass zap_size=2" in first
    assert second.startswith("Fix the exception")


def test_a_flag_that_the_error_asks_for_is_not_to_be_turned_off():
    error = "ValueError: Zap does not support zip. Please set --disable-zip."
    assert not any("Turn off" in each for each in advice(raised(error)))


def test_where_two_parts_meet_either_may_go():
    error = "ValueError: No attention backend fits: kv_cache_dtype not supported"
    first, second, *_ = advice(inside("vllm/a.py", error))
    assert "leave out --kv-cache-dtype" in first
    assert "--attention-backend" in second


def test_a_cache_of_the_models_own_type_is_no_part():
    error = "ValueError: No attention backend fits (kv_cache_dtype=auto)"
    assert not any("--kv-cache-dtype" in each for each in advice(inside("vllm/a.py", error)))


def test_only_a_frameworks_error_is_bisected_by_its_features():
    error = "AssertionError: zap went wrong"
    assert any("one by one" in each for each in advice(inside("megatron/a.py", error)))
    assert not any("one by one" in each for each in advice(raised(error)))


def test_a_kernels_fault_may_be_an_engines_only_if_nothing_shows_the_job():
    assert any("--enforce-eager" in each for each in advice(f"{ILLEGAL}\n"))
    assert not any("--enforce-eager" in each for each in advice(STEPS + raised(ILLEGAL)))


def test_one_file_of_flashinfer_is_one_part():
    remedies = advice(inside("vllm/a.py", "RuntimeError: zap").replace("vllm/a", "vllm/flashinfer/sampling"))
    assert sum("It arose in" in each for each in remedies) == 1


def test_deepspeeds_notice_of_a_cuda_that_it_accepts_is_no_error():
    notice = (
        "Installed CUDA version 12.4 does not match the version torch was compiled with 12.1 but since the "
        "APIs are compatible, accepting this combination\n"
    )
    assert explained(notice, torchrun_summary(1)).cause == "insufficient-evidence"


def test_an_engine_that_asserts_a_limit_is_still_tried_without_its_graphs():
    remedies = advice(inside("vllm/a.py", "AssertionError: assert num_slots >= batch"))
    assert "Change num_slots" in remedies[0]
    assert any("--enforce-eager" in each for each in remedies[:4])
