"""`python -m test.lit [OPTION ...] PATH ...` is `lit`, several times faster."""

from lit.main import main

from test.lit.forking import ForkingTest
from trilith._cli.pass_names import describe_passes
from trilith.dialect.context import mlir_context

if __name__ == "__main__":
    with mlir_context():
        describe_passes()  # which imports them all
    main({"format": ForkingTest()})
