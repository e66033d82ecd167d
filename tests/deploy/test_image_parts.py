import numpy as np
import pytest

from branchify import BranchifyError
from branchify.core.info import ModelInfo
from branchify.core.seen import SeenImages
from branchify.data.digests import digests_of
from branchify.data.labelled import LabelledData
from branchify.data.samples import Sample
from branchify.workflows.deploy.image_parts import divide


def samples(numbers, prefix="", group=lambda _: None):
    """Those with one number are copies."""
    pixels = [np.array([[divmod(number, 256)]], np.uint8)[0] for number in numbers]
    return [
        Sample(f"{prefix}{n}", "ab"[n % 2], p, group=group(n)) for n, p in zip(numbers, pixels, strict=True)
    ]


def having_seen(learned=(), chosen_by=()):
    learned, chosen_by = (SeenImages.of(digests_of(samples(numbers))) for numbers in (learned, chosen_by))
    return "model", ModelInfo(learned_from=learned, chosen_by=chosen_by)


def numbers_in(parts):
    return [
        [int(s.name.split("/")[-1]) for s in part]
        for part in (parts.choosing, parts.calibrating, parts.reporting)
    ]


def test_no_image_has_two_jobs_or_was_seen_by_any_model():
    dataset = LabelledData(("a", "b"), {"all": samples(range(400)) + samples(range(200, 300), "copies/")})
    parts = divide(
        dataset, "photos", [having_seen(range(50)), having_seen(range(30, 80), range(80, 100))], None, 59
    )
    choosing, calibrating, reporting = numbers_in(parts)
    assert sorted(choosing + calibrating + reporting) == list(range(100, 400))
    assert (len(choosing), len(calibrating), len(reporting), parts.left_out) == (120, 120, 60, 200)


def test_a_test_split_only_reports_and_shares_no_group_with_the_others():
    def patient(number):
        return str(number // 2)

    splits = {"val": samples(range(401), "", patient), "test": samples(range(401, 450), "", patient)}
    choosing, calibrating, reporting = numbers_in(
        divide(LabelledData(("a", "b"), splits), "", [("model", ModelInfo())], None, 59)
    )
    assert sorted(number // 2 for number in choosing + calibrating) == list(range(201))
    assert [number // 2 for number in reporting] == list(range(201, 225))


def test_the_number_that_it_asks_for_is_enough():
    def divided(count):
        return divide(
            LabelledData(("a", "b"), {"val": samples(range(count))}),
            "photos",
            [("model", ModelInfo())],
            None,
            59,
        )

    with pytest.raises(BranchifyError, match=r"has 98 images .* at least 99"):
        divided(98)
    assert list(map(len, numbers_in(divided(99)))) == [20, 59, 20]
