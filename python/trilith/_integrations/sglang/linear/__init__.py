"""The layers of KDA and of the gated delta rule, which SGLang calls linear attention."""
