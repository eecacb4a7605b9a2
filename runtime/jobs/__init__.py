"""Whole jobs, each made of ordinary requests. So they run alike on a loaded model, a scripted one and a server."""
