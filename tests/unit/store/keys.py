from moeval.formats.precision import Precision
from moeval.formats.row import RowKey
from moeval.store.references import Store
from unit.verdict.builders import ORIGIN, PROTOCOL, evidence, items, probes


def key(model="org/model", protocol=PROTOCOL, extra_acc_spec=None, **precision):
    return RowKey(
        task="task",
        model=model,
        precision=Precision(**{"dtype": "bfloat16"} | precision),
        checkpoint_dtype="bfloat16",
        protocol=protocol,
        extra_acc_spec=extra_acc_spec,
    )


def store_with(folder, text):
    (folder / "task.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Store(folder)


def record(store, for_key, scores=(1.0, 0.0), answers=None, **origin):
    stored = evidence(items(scores), probes(2, 2))
    fields = {
        "accuracy": round(100 * sum(scores) / len(scores), 3),
        **for_key.precision.model_dump(exclude_none=True),
        "moeval": ORIGIN | {"protocol": for_key.protocol.model_dump(exclude_defaults=True)} | origin,
    }
    store.record(for_key, fields, stored, answers or {})
    return stored
