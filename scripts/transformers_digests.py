"""Makes `trilith.patch_transformers` recognise the installed transformers. Then run test/integrations/transformers."""

from trilith._integrations.transformers import recognition

recognition.DIGESTS.write_text(recognition.installed_digests())
