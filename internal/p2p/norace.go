//go:build !race

package p2p

func raceRelease() {}
func raceAcquire() {}
