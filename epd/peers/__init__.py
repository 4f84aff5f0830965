"""Launch commands of vLLM and SGLang, translated into epd's own flags."""
