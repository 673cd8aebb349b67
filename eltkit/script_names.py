"""The names of train_elt.py that the kit may use, by subject. All others are the script's own, and free to change.

tests/test_layout.py holds the kit to these lists, and the lists to what the kit uses.
"""

FOR_EVERY_JOB = {
    "errors and files": "UserError require read_file write_file write_json compile_c",
    "settings": "Shape Config KNOBS SYNONYMS PRESETS show given_knobs load_config check_config config_from_json",
    "data": "find_tokenizer Tokenizer Speller train_tokenizer Corpus load_corpus",
    "the model": "Model Context rotary_tables followers",
    "the artifact": "load_model open_model layout_of calibrate check_cap",
    "scoring": "Windows Learner Mixer",
    "training": "World RunFolder Trainer Batch Step",
}

# A benchmark times or interrupts a part of the script, so it has to name that part.
FOR_BENCHMARKS_ONLY = {
    "a run's phases": "main run prepare export_model score_artifact keep_freed_memory graphs_compiled",
    "training": "parse_knob data_folder model_cap Stream Log Pretrainer Plan read_checkpoint",
    "the model": "Linear new_model read_rows",
    "scoring": "Validation for_scoring predictions",
    "the mixer": "Proposal PROPOSALS TARGET_LOG_PROB network_evidence spread_score",
}
