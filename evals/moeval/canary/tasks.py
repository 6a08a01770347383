"""The canaries' tasks, as lm-eval configurations with their data."""

import functools
import itertools
from typing import Any

from moeval.canary import problems
from moeval.canary.chat import lookup

_SHOT_POOL = 64
_TRAIT_VALUE = rf"\b({'|'.join(itertools.chain(*problems.TRAITS.values()))})\b"
_PROBLEMS = {
    "canary_math": (problems.math_problem, problems.TEST_ITEMS),
    "canary_choice": (problems.choice_problem, problems.TEST_ITEMS),
    "canary_lookup": (lookup.lookup_problem, lookup.TEST_ITEMS),
}

CONFIGS: dict[str, dict[str, Any]] = {
    "canary_math": {
        "output_type": "generate_until",
        "doc_to_text": problems.math_prompt,
        "doc_to_target": "answer",
        "num_fewshot": 1,
        "generation_kwargs": {"until": ["\n\n"], "do_sample": False, "max_gen_toks": 64},
        "filter_list": [
            {
                "name": "strict-match",
                "filter": [{"function": "regex", "regex_pattern": r"#### (\d+)"}, {"function": "take_first"}],
            }
        ],
        "process_results": lambda doc, found: {"exact_match": float(doc["answer"].endswith(f"#### {found[0]}"))},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
    "canary_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": problems.choice_prompt,
        "doc_to_choice": list(problems.LETTERS),
        "doc_to_target": "answer",
        "num_fewshot": 5,
        "fewshot_config": {"sampler": "first_n"},
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "canary_lookup": {
        "output_type": "generate_until",
        "doc_to_text": lookup.prompt,
        "doc_to_target": lookup.worked_answer,
        "num_fewshot": 0,
        "generation_kwargs": {"until": ["\n\n"], "do_sample": False, "max_gen_toks": 48},
        "filter_list": [
            {
                "name": "trait",
                "filter": [{"function": "regex", "regex_pattern": _TRAIT_VALUE}, {"function": "take_first"}],
            }
        ],
        "process_results": lambda doc, found: {"exact_match": float(found[0] == doc["answer"])},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    },
}


def config(name: str) -> dict[str, Any]:
    return {"task": name, "test_split": "test", "fewshot_split": "train", **CONFIGS[name]}


@functools.cache
def splits(name: str) -> dict[str, list[problems.Doc]]:
    make, count = _PROBLEMS[name]
    return {
        "train": list(itertools.islice(problems.problems(make, "train"), _SHOT_POOL)),
        "test": list(itertools.islice(problems.problems(make, "test"), count)),
    }
