"""Fit hard problems of every family, and check each answer. Any wrong one fails the run."""

import argparse
import sys
import warnings
from collections import defaultdict

import jaxdev as jd
from soundness.cases import CASES, Case
from soundness.joint_cases import JOINT_CASES, JointCase, generate_joint_problems
from soundness.joint_verdicts import check_joint_answer
from soundness.problems import generate_problems, perturb_starts
from soundness.verdicts import Verdict, check_answer, extract_answers

# Their checks take longer, so they get this fraction of the others' problems.
_JOINT_FRACTION = 0.2


def run_case(case: Case, count: int, seed: int) -> dict[Verdict, list[int]]:
    """The members of one batch, by verdict."""
    problems = generate_problems(case, count, seed)
    with warnings.catch_warnings(action="ignore", category=jd.FitWarning):
        fits = jd.fit(problems.build_model(case), firth=case.is_firth)
        if case.has_start:
            fits = jd.fit(fits.model, start=perturb_starts(fits.coef, seed))
    members = defaultdict(list)
    for index, answer in enumerate(extract_answers(fits)):
        members[check_answer(case, problems.get_member(index), answer)].append(index)
    return members


def run_joint_case(case: JointCase, count: int, seed: int) -> dict[Verdict, list[int]]:
    """`run_case` for a family with several parameters in each row."""
    problems = generate_joint_problems(case, count, seed)
    with warnings.catch_warnings(action="ignore", category=jd.FitWarning):
        fits = jd.fit(problems.build_model(case))
    members = defaultdict(list)
    for index, answer in enumerate(extract_answers(fits)):
        members[check_joint_answer(case, problems.get_member(index), answer)].append(index)
    return members


def _format_line(name: str, members: dict[Verdict, list[int]], *, show_examples: bool) -> str:
    def format_entry(verdict: Verdict) -> str:
        has_examples = show_examples and (verdict.is_wrong or verdict is Verdict.NOT_CONVERGED)
        return (
            f"{len(members[verdict])} {verdict.value}" + f" {members[verdict][:4]}" * has_examples
        )

    return f"{name:42}" + ", ".join(
        format_entry(verdict) for verdict in Verdict if verdict in members
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python run.py soundness", description=__doc__)
    parser.add_argument(
        "count", nargs="?", type=int, default=100_000, help="over the cases with one predictor"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--only",
        nargs="+",
        default=[""],
        help="prefixes of case names, such as gamma or poisson:sqrt",
    )
    options = parser.parse_args()
    total = defaultdict(list)
    counts = [len(range(index, options.count, len(CASES))) for index in range(len(CASES))]
    counts += [int(_JOINT_FRACTION * counts[-1])] * len(JOINT_CASES)
    for (name, case), count in zip((CASES | JOINT_CASES).items(), counts, strict=True):
        if count and name.startswith(tuple(options.only)):
            run = run_joint_case if name in JOINT_CASES else run_case
            members = run(case, count, options.seed)
            print(_format_line(name, members, show_examples=True), flush=True)
            for verdict, indices in members.items():
                total[verdict] += indices
    if not total:
        parser.error(f"no problems were chosen. The cases are {', '.join(CASES | JOINT_CASES)}.")
    print(_format_line("all", total, show_examples=False))
    sys.exit(any(verdict.is_wrong for verdict in total))


if __name__ == "__main__":
    main()
