"""`pyarrow` is an extra: flows of rows never import it, and all that needs it says what to install."""

import pyarrow as pa

from iceflow.codec.batch import RecordBatch
from iceflow.model.tags import Tag


def test_each_way_into_columns_says_what_to_install(shell):
    (shell.directory / "batch").write_bytes(RecordBatch.from_arrow(pa.table({"a": [1]}), Tag()).encode())
    script = shell.python("""
        import sys
        sys.modules["pyarrow"] = None
        import iceflow as ice

        class Frame:
            def __arrow_c_stream__(self, schema=None): ...

        class Frames(ice.io.Source):
            def read(self):
                return Frame()

        rows = ice.Flow("rows").source(ice.io.Items([{"a": 1}]))
        for attempt in (
            lambda: ice.io.Csv("in.csv", types={"a": int}),
            lambda: ice.io.Jsonl("in.jsonl", types={"a": int}),
            lambda: ice.io.Parquet("in.parquet"),
            lambda: rows.group_by("a").aggregate(n=ice.agg.count()),
            lambda: rows.map_arrow(print),
            lambda: rows.to_arrow(),
            lambda: ice.Flow("frames").source(Frames()).collect(),
            lambda: ice.RecordBatch.decode(open("batch", "rb").read(), ice.Tag()),
        ):
            try:
                attempt()
            except ice.IceFlowError as error:
                print("iceflow[arrow]" in str(error))
    """)
    script.finish()
    assert script.out.split() == ["True"] * 8


def test_flows_of_rows_never_import_it(shell):
    shell.write("in.csv", "name,at\na,1\nb,2\n")
    script = shell.python("""
        import sys
        import iceflow as ice

        class Refuse:
            def find_spec(self, name, *_):
                assert name != "pyarrow", "pyarrow was imported"

        sys.meta_path.insert(0, Refuse())
        flow = ice.Flow("rows")
        rows = flow.source(ice.io.Csv("in.csv")).map(lambda row: row | {"at": int(row["at"])}, instances=2)
        rows = rows.with_time("at", lateness=0).select("name").cache(instances=1)
        rows.take(2).sink(ice.io.Jsonl("out.jsonl"))
        print(len(rows.key_by(lambda row: row["name"]).window(ice.Fixed(10)).reduce(max).collect(workers=2)))
    """)
    script.finish()
    assert script.out == "2\n" and len(shell.read("out.jsonl").splitlines()) == 2
