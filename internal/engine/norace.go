//go:build !race

package engine

func raceRelease() {}
func raceAcquire() {}

const raceEnabled = false
