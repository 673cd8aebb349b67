"""The names of train_elt.py that the kit may use, by subject. All others are the script's own, and free to change.

tests/test_layout.py holds the kit to these lists, and the lists to what the kit uses.
"""

FOR_EVERY_JOB = {
    "errors and files": "UserError require SCRIPT Log read_file write_file write_json compile_c keep_freed_memory",
    "settings": "Shape Config KNOBS SYNONYMS PRESETS show given_knobs config_from_json",
    "data": "SPACE_MARK find_tokenizer Tokenizer Speller train_tokenizer Stream Corpus load_corpus check_denominator",
    "the model": "Model Context has_fingerprint compute_dtype",
    "quantization": "matrices_of Calibration watched watch_head fisher_probe assume_unseen",
    "the artifact": "OtherModel read_prefix read_payload load_model layout_of least_cap export_weights load_weights",
    "scoring": "Validation Windows FIRST_GATE Mixer network_evidence Probe prove prove_scoring",
    "training": "World RunFolder Trainer Batch Plan Step token_nats student_terms",
}

# What the kit asks of the script that defined a model. Runs keep their scripts, so a new name shuts out old runs.
OF_A_RUNS_OWN_SCRIPT = """
    SCRIPT UserError OtherModel has_fingerprint open_model load_model layout_of calibrate check_cap prove_scoring
    Config KNOBS PRESETS given_knobs load_config check_config config_from_json Tokenizer
    Context rotary_tables followers Windows Learner Mixer World RunFolder Trainer
    Log FIRST_GATE MIXER_SOURCE headline_nats DocumentLearner ChunkContext document_pieces lay_out
"""

# A benchmark times or interrupts a part of the script, so it has to name that part.
FOR_BENCHMARKS_ONLY = {
    "a run's phases": "main run prepare export_model score_artifact graphs_compiled",
    "training": "parse_knob load_config check_config data_folder model_cap Pretrainer read_checkpoint",
    "checkpoints": "CompactOptimizer",
    "the model": "Linear new_model read_rows calibrate",
    "scoring": "for_scoring predictions",
    "the mixer": "MIXER_SOURCE ECHO_WORDS Proposal PROPOSALS TARGET_LOG_PROB spread_score",
}
