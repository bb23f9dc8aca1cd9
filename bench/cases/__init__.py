"""Every case, in the order of the report. A new family is a module here with a `CASES` of its own."""

from bench.cases import dspark, dspark_draft, first_call, kda, nsa, nsa_decoding

CASES = (*nsa.CASES, *nsa_decoding.CASES, *kda.CASES, *dspark.CASES, *dspark_draft.CASES, *first_call.CASES)
