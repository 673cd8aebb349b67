"""The names of train_elt.py that the kit may use, by subject. All others are the script's own, and free to change.

tests/test_layout.py holds the kit to these lists, and the lists to what the kit uses.
"""

FOR_EVERY_JOB = {
    "errors and files": "UserError require read_file write_file write_json sha256 ceil_div compile_c",
    "settings": "Shape Config KNOBS SYNONYMS PRESETS show given_knobs load_config check_config config_from_json",
    "data": "data_folder find_tokenizer SHARD_MAGIC SHARD_HEADER_BYTES Tokenizer train_tokenizer Corpus load_corpus",
    "the model": "Model Context rotary_tables followers token_nats",
    "the artifact": "load_model open_model calibrate model_cap check_cap",
    "its format": "PAYLOAD_START Codes read_prefix read_payload unpack matrices_of small_parameters_of spread_classes",
    "scoring": "Windows Learner Mixer MIXER_SOURCE",
    "training": "World RunFolder Trainer Batch Step add_terms",
}

# A benchmark times or interrupts a part of the script, so it has to name that part.
FOR_BENCHMARKS_ONLY = {
    "a run's phases": "main run prepare export_model score_artifact keep_freed_memory graphs_compiled",
    "training": "parse_knob Stream Log Pretrainer Plan read_checkpoint",
    "the model": "Linear new_model read_rows",
    "scoring": "Validation for_scoring predictions PIECE_WINDOWS",
    "the mixer": "Proposal PROPOSALS TARGET_LOG_PROB network_evidence spread_score",
}
