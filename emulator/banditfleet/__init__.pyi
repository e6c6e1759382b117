"""The public names. `lazy_loader` reads this file, as do type checkers and editors."""

from . import covert as covert
from .api import run as run
from .api import run_async as run_async
from .device import BanditfleetError as BanditfleetError
from .device import History as History
from .device import InputError as InputError
from .device import RunError as RunError
from .device import serve as serve
from .device import serve_async as serve_async
from .display.report import write_report as write_report
from .record.verify import Verification as Verification
from .record.verify import verify as verify
from .result import Result as Result
from .result import load as load
from .sensors.judging.judgement import Judgement as Judgement
from .sensors.judging.judgement import judge as judge
from .simulation.api import simulate as simulate
from .simulation.folder import read_sweep as read_sweep
from .simulation.result import Sweep as Sweep
from .tasks.fleet.summary import Summary as Summary
from .testing import Fleet as Fleet
from .testing import PremiseWarning as PremiseWarning
from .testing import StartFleet as StartFleet
