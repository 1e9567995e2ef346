"""What a run of `pack` did."""

from dataclasses import dataclass
from typing import Any

from unspool.loading.data.catalog import some_names


@dataclass(repr=False)
class Report:
    """Printing it gives the counts, classes, sizes and fidelity."""

    receipts: list[dict[str, Any]]  # of this job's shards
    reused: int
    classes: list[str]
    unused: list[str]  # why files that are in no shard's source were left out
    source_bytes: int
    max_error: int | None

    def _total(self, field: str) -> Any:
        return sum(receipt.get(field, 0) for receipt in self.receipts)

    @property
    def samples(self) -> int:
        return self._total("samples")

    @property
    def left_out(self) -> list[str]:
        """Why each sample that was left out was."""
        return [reason for receipt in self.receipts for reason in receipt["left_out"]] + self.unused

    def doubts(self) -> list[str]:
        doubts, stored = [], self._total("bytes")
        labelled = self._total("labelled")
        if 0 < labelled < self.samples and all("labelled" in receipt for receipt in self.receipts):
            doubts.append(
                f"{self.samples - labelled:,} of {self.samples:,} samples have no label, which Loader will refuse."
            )
        if self.samples and stored > self.source_bytes:
            is_padding = self._total("nic_bytes") < max(self.source_bytes, stored / 2)
            cause = (
                "These images are too small to gain: tar adds about 2 kB to each"
                if is_padding
                else "The source is smaller already"
            )
            doubts.append(f"The pack is larger than its source. {cause}. Loader can read the source as it is.")
        return doubts

    def __str__(self) -> str:
        if not self.receipts:
            return "This job has nothing to do: there are fewer shards than jobs."
        reused = f" ({self.reused:,} done earlier)" if self.reused else ""
        lines = [f"Packed {self.samples:,} images into {len(self.receipts):,} shard(s){reused}."]
        if self.classes:
            lines.append(f"Classes ({len(self.classes):,}): {some_names(self.classes, 30)}.")
        else:
            lines.append("There are no class names" + ("." if self._total("labelled") else ", and no labels."))
        before, after = max(self.source_bytes, 1), self._total("bytes")
        change = (
            f"{abs(before - after):,} bytes ({abs(1 - after / before):.1%}) {'saved' if after <= before else 'more'}"
        )
        lines.append(
            f"Size: {before:,} bytes to {after:,}, {change}. "
            f"Of that, images are {self._total('nic_bytes'):,}, and the rest is other fields, tar headers and padding."
        )
        measured = [receipt for receipt in self.receipts if receipt["psnr_images"]]
        if measured and self.max_error is not None:
            lines.append(f"Largest error: {max(receipt['largest_error'] for receipt in measured)}.")
        elif measured:
            mean, lowest = (
                self._total("psnr_sum_db") / self._total("psnr_images"),
                min(r["psnr_min_db"] for r in measured),
            )
            lines.append(f"PSNR: mean {mean:.2f} dB, lowest {lowest:.2f} dB.")
        return "\n".join(lines)

    __repr__ = __str__
