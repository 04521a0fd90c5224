"""Find wrong and missing labels. `pipeline` runs the steps, and `error_model` has the method."""

from comodal.concepts.audit.pipeline import audit as audit
from comodal.concepts.audit.pipeline import audit_batches as audit_batches
from comodal.concepts.audit.pipeline import suggest_fixes as suggest_fixes
from comodal.concepts.audit.tables import summarize as summarize
