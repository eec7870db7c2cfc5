"""Which keys of foreign shards become columns, and of which types. That takes a pass of its own over the shards."""

import re
from functools import partial

from shardkit.errors import DatasetError
from shardkit.runtime.display import excerpt
from shardkit.runtime.workers import Pool
from shardkit.schema.cells import UNFIT_MARK
from shardkit.schema.column_names import stored_name
from shardkit.schema.field import Field, new_column
from shardkit.sources.column_reading import ColumnSurvey, column_for, refuse_over_limits
from shardkit.sources.kept_columns import KeptColumns
from shardkit.storage import Store
from shardkit.tools.scan import SampleKeys, values_in

# What an image tells of itself, and the other spellings that shardkit's own features have beside a value.
_NO_COLUMN = re.compile(r"image/(?:format|height|width|channels|colorspace|(?:class|segmentation/class|label)/.*)")
_BESIDE = re.compile(r"(.+)/(?:text|filename)")


def _survey(store: Store, name: str, keys: SampleKeys, kept: KeptColumns) -> dict[str, ColumnSurvey]:
    """Return what a shard has under each key that is kept."""
    surveys: dict[str, ColumnSurvey] = {}
    for number, batch in enumerate(values_in(store, name)):
        keys = keys if number else keys.settled(*batch[0], store.locate(name))
        found = dict.fromkeys(key for _, own in batch for key in own.keys)
        are_features = not batch[0][0].key  # only a tar's samples have keys
        for key in found:
            is_beside = (beside := _BESIDE.fullmatch(key)) and beside[1] in found
            is_further = not (keys.is_used(key) or _NO_COLUMN.fullmatch(key) or is_beside)
            if not (column := kept.name_of(key) or (kept.keeps_all and is_further and stored_name(key))):
                continue
            given = kept.types.get(column)
            if key not in surveys:
                known = new_column(column, given) if given else None
                surveys[key] = ColumnSurvey(name, column, known, is_typed=are_features)
            if given:
                continue
            cells = [own.cell(key) for _, own in batch if not own.is_damaged]
            if any(cell.startswith(UNFIT_MARK) for cell in cells):
                raise DatasetError(
                    f"{store.locate(name)}: {excerpt(key)} holds bytes that are no text. If they are files, keep it "
                    f"as {key}:image or {key}:mask. If not, name the other keys in --keep-columns."
                )
            surveys[key].is_typed |= any(own.is_inside(key) for _, own in batch)
            surveys[key].infer(cells, lists_lack_brackets=are_features)
    return surveys


def foreign_columns(
    pool: Pool, store: Store, names: list[str], keys: SampleKeys, kept: KeptColumns
) -> dict[str, Field]:
    """Return the columns, still with no ids, by the keys that hold them."""
    tasks = ((name, partial(_survey, store, name, keys, kept)) for name in names)
    by_shard = dict(pool.run(tasks)) if kept else {}
    columns = {}
    for key in dict.fromkeys(key for name in sorted(by_shard) for key in by_shard[name]):
        surveys = [own[key] for own in by_shard.values() if key in own]
        name = surveys[0].field.key
        columns[key] = new_column(name, column_for(name, surveys, None).type_name)
    if lacked := kept.types.keys() - {field.key for field in columns.values()}:
        raise DatasetError(f"no sample in {store} has the key {excerpt(min(lacked))}. Leave it out of --keep-columns.")
    refuse_over_limits(str(store), list(columns.values()))
    return columns
