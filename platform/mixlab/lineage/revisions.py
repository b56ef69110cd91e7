"""Plans a recorded revision again, with the settings and the device that it was recorded with."""

from dataclasses import replace

from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import JobRow, StudyRow
from mixlab.lineage.recorder import is_revision, replace_plan
from mixlab.planning.device import TargetDevice
from mixlab.planning.plan import Plan, plan_on_device
from mixlab.planning.planner import plan_study, require_known_device
from mixlab.study.loading import Study, load_submitted
from mixlab.study.schema import RunSettings


def _load_revision(study_id: str) -> tuple[Study, TargetDevice]:
    """Load a revision and its device. It is loaded as submitted, which checks its paths again."""
    with transaction(write=False) as session:
        row = session.get_one(StudyRow, study_id)
        settings = {run.arm_name: run.settings for run in row.runs}
        device = row.runs[0].design.get("device") if row.runs else None
    study = load_submitted(row.text, row.scale, row.folder)
    arms = [
        replace(arm, settings=RunSettings.from_stored(settings[arm.name]))
        if arm.name in settings
        else arm
        for arm in study.arms
    ]
    unknown = TargetDevice("cpu", False, "No device was recorded.", known=False)
    return replace(study, name=row.name, arms=arms), TargetDevice(**device) if device else unknown


def plan_revision(study_id: str) -> Plan:
    return plan_on_device(*_load_revision(study_id))


def plan_job(job: JobRow) -> Plan:
    """Plan a queued job. A study that was queued while its cluster was down gets its device now."""
    study, device = _load_revision(job.study_id)
    plan = plan_on_device(study, device)
    if job.only_data:
        return replace(plan.only_data(), study=plan.study)
    with transaction(write=False) as session:
        ids = [run.id for run in session.get_one(StudyRow, job.study_id).runs]
    if device.known or ids != [run.id for run in plan.runs]:
        return plan
    require_known_device(plan := plan_study(study))
    if not is_revision(job.study, plan):
        with transaction() as session:
            replace_plan(session, session.get_one(StudyRow, job.study_id), plan)
    return plan
