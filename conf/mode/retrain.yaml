name: retrain
