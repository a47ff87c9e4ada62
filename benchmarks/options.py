"""The command-line options that the benchmark and the comparison of checkouts share."""

import logging
import warnings

from benchmarks.harness import Timing


def parse(parser, suites):
    """The parsed options, with `timing`. `suites` are those that run when none is named."""
    about = f"modules of benchmarks/; by default {', '.join(suites)}"
    parser.add_argument("suites", nargs="*", default=suites, metavar="SUITE", help=about)
    parser.add_argument("-k", default="", help="only the jobs whose names contain this")
    parser.add_argument("--quick", action="store_true", help="a third of the rounds")
    parser.add_argument("--best", action="store_true", help="the fastest round, not the median")
    parser.add_argument(
        "--cpu",
        action="store_true",
        help="CPU time, which adds up this process's threads and leaves out child processes",
    )
    options = parser.parse_intermixed_args()
    options.timing = Timing(options.cpu, options.best, options.quick)
    return options


def silence_notices():
    """The peers' notices would break up the tables."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
