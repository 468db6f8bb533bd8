import json

import numpy as np
import pytest
from scipy.stats import binom

from tests.support import ROOT, make_detections, make_image_record
from weedet_mm.cli.formatting import format_spraying
from weedet_mm.errors import UserError
from weedet_mm.evaluation.confidence_bound import compute_min_sample_size, compute_upper_bound
from weedet_mm.evaluation.spraying import (
    SPRAY_METRIC_NAMES,
    compute_spraying_metrics,
    evaluate_spraying,
    validate_max_crop_hits,
)
from weedet_mm.study.report.footnotes import build_footnotes
from weedet_mm.study.report.tables import Tables

ROLES = dict(soy="crop", grass="weed", stone=None)
WEEDS = [[0, 0, 250, 250], [500, 0, 750, 250]]
CROP = [[0, 500, 250, 750], [500, 500, 750, 750]]
FIELD = make_image_record([*WEEDS, *CROP], [1, 1, 0, 0])
CROP_ROW = [[10 * index, 900, 10 * index + 8, 908] for index in range(100)]


def evaluate_field(test_detections, val_detections, max_crop_hits, confidence=0.3, **options):
    test, val = ([FIELD], [test_detections]), ([FIELD], [val_detections])
    return evaluate_spraying(test, val, ROLES, max_crop_hits, confidence, **options)


def evaluate_crop_row(crop_scores, max_crop_hits, crop_count=100, weed_scores=(0.905, 0.205)):
    """Evaluate two weeds and a crop row, whose first plants get weed boxes with `crop_scores`."""
    image = make_image_record([*WEEDS, *CROP_ROW[:crop_count]], [1, 1] + [0] * crop_count)
    boxes = [*WEEDS, *CROP_ROW[: len(crop_scores)]]
    split = ([image], [make_detections(boxes, [*weed_scores, *crop_scores], [1] * len(boxes))])
    return evaluate_spraying(split, split, ROLES, max_crop_hits, 0.314)


def test_spray_curves_match_hand_computed_fractions():
    boxes = [WEEDS[0], [0, 0, 250, 1000], WEEDS[1], CROP[1], CROP[1]]
    detections = make_detections(boxes, [0.805, 0.605, 0.405, 0.9, 0.9], [1, 1, 1, 0, 2])
    curves = evaluate_field(detections, detections, 0.05)["curves"]
    points = [[curves[key][index] for key in SPRAY_METRIC_NAMES] for index in (80, 79, 59, 39)]
    assert points == [[0, 0, 0], [0.5, 0, 1 / 16], [0.5, 0.5, 4 / 16], [1, 0.5, 5 / 16]]


@pytest.mark.parametrize(("hits", "plants"), [(0, 59), (1, 100), (4, 100), (100, 2084)])
def test_upper_bound_leaves_five_percent_in_the_binomial_tail(hits, plants):
    (bound,) = compute_upper_bound(np.array([[hits]]), np.array([plants]))
    assert binom.cdf(hits, plants, bound) == pytest.approx(0.05)


def test_upper_bound_counts_plants_that_are_hit_together_as_fewer():
    # Columns: 4 hits in one of 5 images, 1 hit in each of 4, and every plant hit.
    hit_counts = np.array([[4, 1, 20], [0, 1, 20], [0, 1, 20], [0, 1, 20], [0, 0, 20]])
    clustered, even, certain = compute_upper_bound(hit_counts, np.full(5, 20))
    # The variance between images is (3.2² + 4 * 0.8²) * 5/4 = 16, and the binomial one 3.84.
    # So 4 of 100 count as 0.96 of 24, just short of 1 of 24, whose bound is 0.183.
    assert clustered == pytest.approx(0.180, abs=0.001)
    assert (even, certain) == pytest.approx((0.0892, 1), abs=1e-4)


def test_min_sample_size_is_the_first_whose_bound_meets_the_limit():
    sizes = [compute_min_sample_size(max_crop_hits) for max_crop_hits in (0, 0.01, 0.05, 0.1, 1)]
    assert sizes == [None, 299, 59, 29, 1]


def test_threshold_is_chosen_by_the_bound_and_not_the_measured_fraction():
    crop_scores = [0.505, 0.405, 0.405, 0.405]
    strict, loose = (
        evaluate_crop_row(crop_scores, max_crop_hits) for max_crop_hits in (0.05, 0.09)
    )
    assert [strict[key] for key in ("threshold", "weeds_hit", "crop_hit")] == [0.9, 0.5, 0]
    assert [loose[key] for key in ("threshold", "weeds_hit", "crop_hit")] == [0.2, 1, 0.04]
    assert format_spraying(loose).splitlines()[1] == (
        "On val it hits 4.0% of 100 crop plants: at most 8.9%, with 95% confidence."
    )


def test_too_few_crop_plants_fall_back_to_the_confidence_and_name_the_count_needed():
    too_few, enough = (evaluate_crop_row([], 0.05, count) for count in (58, 59))
    assert (too_few["max_crop_hits"], too_few["threshold"]) == (None, 0.314)
    assert (enough["max_crop_hits"], enough["threshold"]) == (0.05, 0.2)
    assert "of 58 crop plants" in format_spraying(too_few)
    assert "to show a cap of 5%: that needs at least 59." in format_spraying(too_few)
    assert "a cap of 0%: no sample can." in format_spraying(evaluate_crop_row([], 0))


def test_threshold_comes_from_val_and_a_limit_exceeded_on_test_is_reported():
    val = (
        [make_image_record([*WEEDS, *CROP_ROW], [1, 1] + [0] * 100)],
        [make_detections(WEEDS, [0.9, 0.555], [1, 1])],
    )
    test = ([FIELD], [make_detections([CROP[0]], [0.7], [1])])
    metrics = evaluate_spraying(test, val, ROLES, 0.05, 0.3)
    assert [metrics[key] for key in ("threshold", "weeds_hit", "crop_hit")] == [0.55, 0, 0.5]
    assert "The cap of 5% does not hold on this split." in format_spraying(metrics)


def test_no_safe_threshold_sprays_nothing():
    metrics = evaluate_crop_row([0.95, 0.95], 0.05)  # 2 of 100 have a bound of 6.2%
    assert [metrics[key] for key in ("threshold", "weeds_hit", "ground_sprayed")] == [None, 0, 0]
    verdict, at_confidence, on_val = format_spraying(metrics).splitlines()
    assert verdict.startswith("Spraying: no threshold hits a val weed")
    assert at_confidence.startswith("Spraying above 0.314, with no cap on crop hits, hits 50.0%")
    assert on_val.startswith("On val it hits 2.0% of 100 crop plants: at most 6.2%")


def test_metrics_are_exact_at_a_confidence_between_grid_points():
    metrics = evaluate_crop_row([0.312, 0.316], None)
    assert (metrics["threshold"], metrics["crop_hit"]) == (0.314, 0.01)
    assert format_spraying(metrics).startswith("Spraying above 0.314, with no cap")


@pytest.mark.parametrize("threshold", [0.5, 0.31])
def test_a_score_equal_to_the_threshold_is_not_sprayed(threshold):
    tied = make_detections(WEEDS, [np.float32(threshold), 0.9], [1, 1])
    assert evaluate_field(tied, tied, None, threshold)["weeds_hit"] == 0.5


def test_a_weed_box_on_a_higher_scoring_crop_box_is_sprayed_only_with_per_class_nms():
    both = make_detections([CROP[0], CROP[0]], [0.9, 0.6], [0, 1])
    agnostic, per_class = (evaluate_field(both, both, None, nms_iou=iou) for iou in (0.7, None))
    assert (agnostic["crop_hit"], per_class["crop_hit"]) == (0, 0.5)
    assert ["per-class" in format_spraying(metrics) for metrics in (agnostic, per_class)] == [0, 1]


def test_evaluate_spraying_omits_metrics_without_crop_or_roles():
    weeds_only = ([make_image_record(WEEDS, [1, 1])], [make_detections(WEEDS, [0.9, 0.2], [1, 1])])
    metrics = evaluate_spraying(weeds_only, weeds_only, ROLES, 0.05, 0.3)
    keys = ("max_crop_hits", "threshold", "weeds_hit", "crop_hit", "too_few_crop_plants")
    assert [metrics[key] for key in keys] == [None, 0.3, 0.5, None, None]
    assert evaluate_spraying(weeds_only, None, ROLES, 0.05, 0.3)["weeds_hit"] == 0.5
    assert evaluate_spraying(weeds_only, weeds_only, dict.fromkeys(ROLES), 0.05, 0.3) is None


def test_stored_curves_without_a_bound_report_no_bound():
    curves = evaluate_crop_row([0.505] * 4, 0.05)["curves"]
    stored = {key: curves[key] for key in SPRAY_METRIC_NAMES}
    metrics = compute_spraying_metrics(stored, stored, 0.05, 0.314)
    assert list(metrics) == ["max_crop_hits", "threshold", *SPRAY_METRIC_NAMES]
    assert format_spraying(metrics).startswith(
        "Spraying above 0.2, with val's measured crop hits within 5%, hits 100.0% of the weeds"
    )


def test_report_names_the_rule_of_each_run():
    results = json.loads((ROOT / "projects/mbm/results/ablation.json").read_bytes())
    _, rows, notes = Tables(results, build_footnotes(results)).spraying()
    assert "Val crop hit, upper bound" not in rows[0]
    assert notes[-1].startswith("Each run's threshold hits the most val weeds with at most 5%")
    assert notes[-1].endswith("with no confidence bound.")

    first, second, third = results["rows"][:3]
    for run in first["runs"]:
        run["spraying"] = evaluate_crop_row([0.5] * 4, 0.09)
    second["runs"][0]["spraying"] = evaluate_crop_row([], 0.05, 23)
    third["runs"][1]["spraying"] = evaluate_crop_row([0.95] * 2, 0.05)
    _, rows, notes = Tables(results, build_footnotes(results)).spraying()
    assert rows[0]["Val crop hit, upper bound"].text == "8.9 ± 0.0"
    text = " ".join(notes)
    assert "95% upper confidence bound of at most 9% on the hits to val's 100 crop plants" in text
    assert f"For {second['name']} seed 0, the threshold is its confidence, since val's 23" in text
    assert f"For {third['name']} seed 1, the threshold is absent" in text


def test_validate_max_crop_hits_rejects_a_percentage():
    with pytest.raises(UserError, match="from 0 to 1"):
        validate_max_crop_hits(5)
